import os
import signal

from tests.support.forking import ForkedProcess
from tests.support.servers import eventually


def test_a_fork_has_its_own_folder_variables_output_and_exit_code(tmp_path):
    code = "import os; print(os.getcwd(), os.environ['WORD'], flush=True); os.write(2, b'oops'); os._exit(3)"
    with ForkedProcess("timeit", code, cwd=tmp_path, env=os.environ | {"WORD": "tea"}) as process:
        assert process.communicate() == (f"{tmp_path} tea\n", "oops")
        assert process.returncode == 3


def test_a_fork_that_is_killed_reports_the_signal():
    with ForkedProcess("timeit", "import signal; print('ready', flush=True); signal.pause()") as process:
        eventually(lambda: process.stdout)
        assert process.poll() is None
        process.signal_group(signal.SIGTERM)
        assert process.wait() == -signal.SIGTERM
