"""The checks of the manual's pages pass what is right, and fail what is wrong."""

import pytest

from tests.docs.fragments import merge
from tests.docs.pages import PageError
from tests.docs.running import run_page
from tests.docs.shown_output import has_figures, missing_lines
from tests.docs.validation import recmill_commands, validate_page


def fence(info, text, directive=None):
    comment = f"<!-- {directive} -->\n" if directive else ""
    return f"{comment}```{info}\n{text}\n```\n\n"


@pytest.fixture
def check(tmp_path):
    """A function that writes a page of these parts, and gives it to `validate_page` or `run_page`."""

    def write_and_check(check_page, *parts):
        page = tmp_path / "page.md"
        page.write_text("".join(parts))
        (tmp_path / "reader").mkdir(exist_ok=True)
        return check_page(page, tmp_path / "reader")

    return write_and_check


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (fence("yaml", "train: {batch_sise: 8}"), "line 1: .*batch_sise"),
        (fence("yaml", "trian: {batch_size: 8}"), "trian"),
        (fence("yaml", "airflow: {retrys: 1}"), "airflow.retrys"),
        (fence('yaml title="other.yaml"', "name: other\nmodel: {type: deepfm}"), "source"),
        (fence("sh", "cd shop && recmill run pipeline.yaml --restrat", "not run: it is slow"), "--restrat"),
        (fence("sh", "recmill predict pipeline.yaml --input rows.csv"), "--output"),
        (fence("sh", "recmill data fetch criteo"), 'no command "fetch"'),
        (fence("python", "print(", "not run: it is slow"), "never closed"),
        ("Use `recmill train --mend`.", "no option --mend"),
    ],
)
def test_a_mistake_is_found_without_running_the_page(check, part, problem):
    with pytest.raises(PageError, match=problem):
        check(validate_page, part)


def test_a_fragment_is_validated_over_the_fragments_that_were_applied(check):
    new_feature = "features: {hour: {type: id, input: position, num_buckets: 24}}"
    use_of_it = fence("yaml", "train: {tables: {hour: {}}}")
    with pytest.raises(PageError, match="hour"):
        check(validate_page, fence("yaml", new_feature), use_of_it)
    check(validate_page, fence("yaml", new_feature, "apply: pipeline.yaml"), use_of_it)


def test_merging_removes_nulls_and_replaces_a_mapping_of_another_type():
    base = {"model": {"type": "a", "depth": 2}, "train": {"epochs": 2, "seed": 1}}
    fragment = {"model": {"type": "b"}, "train": {"seed": None, "holdout": "2d"}}
    assert merge(base, fragment) == {"model": {"type": "b"}, "train": {"epochs": 2, "holdout": "2d"}}


def test_commands_are_found_wherever_a_script_has_them():
    script = """A=1 recmill fg p.yaml \\
    --mend 2> log  # it's a comment
cat > notes <<'END'
recmill isn't run here
END
for day in 1 2; do recmill run p.yaml --set 'a=[1, 2]' | tail -1; done
"""
    assert recmill_commands(script) == [["fg", "p.yaml", "--mend"], ["run", "p.yaml", "--set", "a=[1, 2]"]]


def test_shown_output_may_differ_only_in_numbers_spacing_and_what_it_leaves_out():
    output = "Built 14 days of 140,000 rows in /tmp/store.\nAUC   0.71"
    assert missing_lines("Built 3 days of 9 rows in ….\n…\nAUC 0.5", output) == []
    assert missing_lines("Built 3 days\nWrote 3 days\nAUC high", output) == ["Wrote 3 days", "AUC high"]


def test_figures_can_be_compared_too():
    output = "Wrote 1,080 rows in 9 s.\n user   3,308   0.694\n movie  4,707   0.679"
    assert has_figures("Wrote 1,080 rows in …", output) and has_figures("movie 4,707 0.681", output)
    assert not has_figures("Wrote 1,081 rows in …", output) and not has_figures("movie 4,707 0.694", output)


def test_folders_variables_and_files_carry_over_between_fences(check):
    shown_and_real = check(
        run_page,
        fence("sh", "mkdir work && cd work\nexport KEY=train"),
        fence('yaml title="p.yaml"', "train: {epochs: 2}"),
        fence("yaml", "train: {seed: 7}", "apply: p.yaml"),
        fence("sh", "exit 1", "not run: it would fail"),
        fence("sh", 'recmill check "$KEY.yaml"\necho after', "exits: 2"),
        fence("text", "… train.yaml\nafter"),
        fence("python", "print(open('p.yaml').read())"),
        fence("text", "epochs: 2\nseed: 7"),
    )
    assert len(shown_and_real) == 2


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ([fence("sh", "false\ntrue")], "expected exit code 0, and got .1."),
        ([fence("sh", "recmill check absent.yaml && echo never\ntrue")], "got .2.:\n.*absent.yaml"),
        ([fence("sh", "recmill check absent.yaml | cat")], "got .2."),
        ([fence("sh", "true", "exits: 3")], "expected exit code 3, and got 0"),
        ([fence("sh", "echo hello"), fence("text", "goodbye")], "line 5: the output lacks these lines:\ngoodbye"),
        ([fence("sh", "recmill data get movietweetings")], "download nothing"),
        ([fence("sh", "recmill serve absent.yaml &")], "did not start:\n.*absent.yaml"),
    ],
)
def test_a_failing_command_or_wrong_output_fails_the_page(check, parts, problem):
    with pytest.raises(PageError, match=problem):
        check(run_page, *parts)


@pytest.mark.slow
def test_a_page_can_start_a_server_ask_it_and_stop_it(check, shop_with_champion):
    shown_and_real = check(
        run_page,
        fence("sh", f"recmill serve {shop_with_champion.path} --port 8123 &\ncurl -sf localhost:8123/health"),
        fence("text", 'Serving …\n"version": 1'),
        fence("sh", "kill %1\ncurl -s localhost:8123/health", "exits: 7"),
    )
    assert ":8123" not in shown_and_real[0][1]
