"""Runs small GPU tests under compute-sanitizer's memcheck and racecheck, several at a time.

python tests/sanitize.py                   # every subject
python tests/sanitize.py mamba3 experts    # some
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mamba_rt.backends import why_no_gpu

TOOLS = "memcheck", "racecheck"
LIMIT = "5m"  # for one run, so that one which stalls is named
BOTH_PASSES = "token_loop or pass_matches"


def small_models(*cases):
    return "nn/test_models.py", f"({BOTH_PASSES}) and ({' or '.join(f'[{case}-cuda-bf16]' for case in cases)})"


# A path, and which of its tests to run.
SUBJECTS = {
    "mamba1": small_models("mamba1", "mamba1-odd"),
    "mamba2": small_models("mamba2", "mamba2-tiles"),
    "mamba3": small_models("mamba3", "mamba3-odd"),
    "attention": small_models("attention", "attention-odd"),
    "dragon": small_models("dragon", "dragon-rwkv8"),
    "experts": small_models("moe", "moe-odd"),
    "recompute": ("nn/test_models.py", "cuda-bf16 and with_recomputation and (mamba2 or mamba3)"),
    "pages": ("kernels/test_attention.py", "cuda-bf16 and (across_spans or write_nothing)"),
    "fp8": ("kernels/test_fp8.py", "cuda-fp8 and (shape2 or run_repeats or own_result)"),
    "quantised": ("nn/test_quantized.py", "cuda-bf16 and (test_a_product or lone_token)"),
    "speculation": ("engine/test_promise.py", "cuda-bf16 and draft_model"),
    "products": ("operators", "cuda and bf16 and (test_backward or test_sparse_products or kernels_of_relu)"),
    "embeddings": ("operators", "cuda-bf16 and (bits_of_numpy or any_type_and_layout)"),
    "scans": ("operators", "cuda-bf16 and (one_token_and_no_state or kernels_take_odd_sizes)"),
    "memories": ("operators", "cuda-bf16 and (kernels_and_a_row_alone or test_kernels[)"),
}


def is_clean(tool, subject):
    path, chosen = SUBJECTS[subject]
    # The backend checks the result of every call to the driver itself.
    command = ["timeout", "--verbose", "--kill-after=5", LIMIT, "compute-sanitizer", "--tool", tool]
    command += ["--error-exitcode", "1", "--report-api-errors", "no"]
    command += [sys.executable, "-m", "pytest", "-q", Path(__file__).parent / path, "-k", chosen]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    summary = " ".join(done.stdout.splitlines()[-2:])
    print(f"{tool:10} {subject:12} " + (f"FAILED\n{done.stdout}" if done.returncode else summary), flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=", ".join(SUBJECTS))
    subjects = parser.parse_args().subjects or SUBJECTS
    if unknown := set(subjects) - set(SUBJECTS):
        parser.error(f"there is no subject {min(unknown)!r}")
    if obstacle := why_no_gpu() or (not shutil.which("compute-sanitizer") and "compute-sanitizer is not on the PATH"):
        sys.exit(obstacle)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = [pool.submit(is_clean, *pair) for pair in itertools.product(TOOLS, subjects)]
    sys.exit(not all(run.result() for run in runs))
