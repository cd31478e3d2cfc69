"""The suite's own options for pytest."""

import re

import pytest

import tolerances
from mamba_rt.backends import why_no_gpu

PEER = re.compile("torch|transformers|lm.eval", re.IGNORECASE)


def pytest_addoption(parser):
    parser.addoption("--margins", type=int, default=0, metavar="N", help="list the N tests nearest to their bounds")
    parser.addoption("--require-peers", action="store_true", help="fail a test that skips for want of a peer library")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_without_peer((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_without_peer((yield), item.config)


def _failed_without_peer(report, config):
    """A peer test is one in peers/, or one whose reason to skip names a peer. It may still skip for want of a GPU."""
    if report.skipped and config.getoption("require_peers") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        needs_gpu = reason == why_no_gpu() or "CUDA" in reason or "GPU" in reason
        if (PEER.search(reason) or "peers/" in report.nodeid) and not needs_gpu:
            report.outcome, report.longrepr = "failed", f"--require-peers forbids this skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test's worst check travels in its report, so it also arrives from an xdist worker."""
    tolerances.checks.clear()
    try:
        return (yield)
    finally:
        if tolerances.checks:
            worst = max(tolerances.checks, key=lambda check: check.ratio)
            item.user_properties.append(("margin", (float(worst.ratio), str(worst))))


def pytest_terminal_summary(terminalreporter, config):
    if count := config.getoption("margins"):
        reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
        rows = [(*value, each.nodeid) for each in reports for key, value in each.user_properties if key == "margin"]
        terminalreporter.section("error / bound")
        for ratio, check, test in sorted(rows, reverse=True)[:count]:
            terminalreporter.line(f"{ratio:.2f} {test} {check}")
