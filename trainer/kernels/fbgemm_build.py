"""Checks that the installed build of fbgemm can run on a GPU."""

import torch

from features.runtime.errors import RecmillError


def require_fbgemm_for(device: torch.device, alternative: str) -> None:
    """Raises unless fbgemm has kernels for this GPU. `alternative` tells the user how to do without the GPU."""
    import fbgemm_gpu

    if getattr(fbgemm_gpu, "__variant__", "") == "cpu":
        raise RecmillError(
            f"There is a GPU, but fbgemm is the CPU build. {alternative}, or replace the build:\n"
            "  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && pip install fbgemm-gpu==1.8.0"
        )
    # The wheel is built for sm_80, which runs on every 8.x, and for sm_90a and sm_100a, which run only on 9.0 and 10.0.
    major, minor = torch.cuda.get_device_capability(device)
    if major == 8 or (major, minor) in ((9, 0), (10, 0)):
        return
    try:  # the user may have built fbgemm for this GPU
        torch.ops.fbgemm.asynchronous_complete_cumsum(torch.ones(1, dtype=torch.int64, device=device))
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise RecmillError(
            f"fbgemm cannot run on this {torch.cuda.get_device_name(device)}, whose compute capability is "
            f"{major}.{minor}: {str(error).strip().splitlines()[0]}\n"
            f"Its wheel supports 8.x (A100, A10, L4), 9.0 (H100) and 10.0 (B200). {alternative}, or build fbgemm "
            "from source for this GPU."
        ) from None
