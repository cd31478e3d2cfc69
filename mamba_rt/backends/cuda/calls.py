"""Calls to the CUDA driver, with their one error check."""

from typing import Any

from cuda.bindings import driver as cu

from mamba_rt.utils.errors import MambaError


def check(reply: tuple[Any, ...]) -> Any:
    """A driver call's result, without its status."""
    status, *results = reply
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MambaError("the GPU is out of memory")
    if status:
        raise RuntimeError(f"the CUDA driver reports {status.name}")
    return results[0] if len(results) == 1 else results


def new_event(timed: bool = False) -> Any:
    return check(cu.cuEventCreate(0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
