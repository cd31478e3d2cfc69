"""What `train.py` can do. Every check comes before the run's folder is made."""

import dataclasses
import functools
import math
import typing
from collections.abc import Callable

from mamba_rt import backends
from mamba_rt.backends.interface import Backend
from mamba_rt.backends.interface.runtime import DTYPES
from mamba_rt.cli import profiling, samples, terminal
from mamba_rt.data.arrays import Examples
from mamba_rt.distributed.group import ALONE, ProcessGroup
from mamba_rt.nn.blocks import Recompute
from mamba_rt.nn.finetune import EVERYTHING
from mamba_rt.nn.float_model import HeadConfig
from mamba_rt.training import snapshot
from mamba_rt.training.config import DataConfig
from mamba_rt.training.config_file import Settings
from mamba_rt.training.dpo import DpoStep
from mamba_rt.training.folder import FollowedFolder, RunFolder, default_out
from mamba_rt.training.head_recipe import HeadRecipe
from mamba_rt.training.loop import TrainLoop, steps_after
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.reports import check_extras
from mamba_rt.training.snapshot import Progress
from mamba_rt.training.step import TrainStep
from mamba_rt.training.text_data import DIGEST_MARK, Data
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

ADVICE = "lower 'train.batch_size' and raise 'train.accumulate', set train.recompute=layers, or use a smaller model"
FEW_STEPS = 10


def train(settings: Settings, config_name: str, resume: bool, group: ProcessGroup = ALONE) -> int:
    """Returns the signal that stopped the run, or 0."""
    recipe = recipe_for(settings)
    out = group.all_gather(recipe.config.out or default_out(config_name, resume))[0]
    together = dataclasses.replace(recipe.config.train, batch_size=recipe.config.train.batch_size * group.size)
    recipe.config = dataclasses.replace(recipe.config, out=out, train=together)
    recipe.check_paths()
    check_extras(together)
    folder = (RunFolder if group.is_main else FollowedFolder)(out, resume)
    train_step = _reserve(recipe, group)
    data = recipe.open_data(_digest_mark(folder))
    recipe.count_steps(data)
    config = train_step.config = recipe.config
    prompt = [] if config.head.task else samples.prompt_of(recipe, data)
    if len(set(group.all_gather((data.digest, *(path.name for path in folder.checkpoints()))))) > 1:
        raise MambaError("the ranks see different data or checkpoints: they need a file system that they all share")
    if not folder.checkpoints():
        _start_afresh(recipe, train_step)

    with folder.claimed():
        progress, changes = (
            _resume(folder, recipe, train_step, data) if folder.checkpoints() else (Progress(data.digest), [])
        )
        folder.begin(train_step, progress)
        _describe(recipe, train_step)
        terminal.write("".join(f"{line}\n" for line in data.description))
        print(f"out: {out}", *(f"changed: {change}" for change in changes), sep="\n", flush=True)
        if resume:
            print(f"resuming from step {progress.step}", flush=True)
        loop = TrainLoop(recipe, train_step, data, folder, progress)
        loop.run()

    if progress.step < config.train.steps:
        print(f"stopped and saved at step {progress.step}: continue with out={out} --resume")
        return loop.stopped_by
    speed = loop.timed_steps * config.train.step_tokens / (loop.timed_seconds or 1)
    print(
        f"trained {progress.step:,} steps in {progress.elapsed:.1f} s" + (f" ({speed:,.0f} tokens/s)" if speed else "")
    )
    if progress.best_step:
        print(f"best validation loss: {progress.best_loss:.4f} at step {progress.best_step}")
    print(f"saved the model in {out}", flush=True)
    if group.is_main:
        samples.print_sample(recipe, train_step.network, prompt)
        if config.data.targets and isinstance(data.val, Examples) and not config.head.classifies:
            from mamba_rt.cli.table_report import report  # needs pyarrow, which is optional

            report(folder.path, config, data.val)
    return 0


def dry_run(settings: Settings) -> None:
    recipe = recipe_for(settings)
    train_step = _planned(lambda: backends.planning_backend(recipe.config.dtype), recipe)
    _describe(recipe, train_step, counted=False)
    memory = typing.cast(typing.Any, train_step.ops).memory
    total, temporary = memory.planned_bytes, memory.arena_wanted
    print(f"planned GPU memory: {total:,} bytes ({total / 2**30:.2f} GiB)")
    print(f"  weights, gradients, moments and states: {(total - temporary) / 2**30:.2f} GiB")
    print(f"  activations: {temporary / 2**30:.2f} GiB")


def show(settings: Settings, number: int) -> None:
    recipe = recipe_for(settings)
    if recipe.config.head.task:
        raise MambaError("--show prints text, and this run has a 'head.task'")
    recipe.check_paths()
    samples.print_example(recipe, number)


def profile(settings: Settings) -> None:
    recipe = recipe_for(settings)
    recipe.check_paths()
    train_step = _reserve(recipe)
    if not train_step.ops.traits.is_gpu:
        raise MambaError("--profile times GPU kernels, and this run is on the 'cpu'")
    windows = next(steps_after(0, train_step, recipe.open_data()))
    _start_afresh(recipe, train_step)
    _describe(recipe, train_step, counted=False)
    train_step.step(1, windows).wait()
    print(profiling.table(train_step.profile()))


def recipe_for(settings: Settings) -> Recipe:
    head = schema.convert(HeadConfig, settings.get("head"), "head")
    if not head.task:
        return Recipe(settings)
    if head.task == "forecast" or schema.convert(DataConfig, settings.get("data"), "data").names_columns:
        from mamba_rt.training.table_recipe import TableRecipe  # needs pyarrow, which is optional

        return TableRecipe(settings)
    return HeadRecipe(settings)


def _reserve(recipe: Recipe, group: ProcessGroup = ALONE) -> TrainStep:
    config = recipe.config
    opening = functools.partial(backends.open_backend, config.device, config.dtype, config.graphs, config.gemm)
    train_step = _planned(opening, recipe, group)
    train_step.ops.reserve(ADVICE)
    if recipe.init:
        train_step.load_reference(recipe.init)
    return train_step


def _planned(opening: Callable[[], Backend], recipe: Recipe, group: ProcessGroup = ALONE) -> TrainStep:
    config = recipe.config
    kind = DpoStep if config.dpo.beta else TrainStep
    for recompute in typing.get_args(Recompute):  # from the fastest to the leanest
        train_step = kind(opening(), config, group, recompute, recipe.init)
        if config.train.recompute != "auto" or all(group.all_gather(train_step.ops.fits())):
            break
    return train_step


def _start_afresh(recipe: Recipe, train_step: TrainStep) -> None:
    recipe.start(train_step.network.parameters)
    train_step.optimizer.reset()


def _digest_mark(folder: RunFolder) -> str:
    """A run that version 0.1 began has no mark, and goes on reading its data as it did then."""
    checkpoints = folder.checkpoints()
    if checkpoints and not snapshot.read_progress(checkpoints[-1]).data_digest.startswith(DIGEST_MARK):
        return ""
    return DIGEST_MARK


def _resume(folder: RunFolder, recipe: Recipe, train_step: TrainStep, data: Data) -> tuple[Progress, list[str]]:
    latest, steps = folder.checkpoints()[-1], train_step.config.train.steps
    progress = snapshot.read_progress(latest)
    changes = snapshot.changes(latest, train_step.config)
    if not data.matches(progress.data_digest):
        cause = "'data.path', 'data.val_path' or 'tokenizer' gives other tokens than before"
        cause = "'data.path' or 'data.val_path' holds other values than before" if recipe.config.head.task else cause
        raise MambaError(f"cannot resume: {cause}; for a new run from these weights, use init={latest}")
    if progress.step > steps:
        raise MambaError(f"cannot resume: 'train.steps' is {steps}, but the run is already at step {progress.step}")
    progress.data_digest = data.digest
    snapshot.restore(latest, recipe, train_step)
    return progress, changes


def _describe(recipe: Recipe, train_step: TrainStep, counted: bool = True) -> None:
    """`counted` says whether epochs have been turned into steps."""
    model, train = recipe.config.model, recipe.config.train
    kinds = " + ".join(f"{model.layer_kinds.count(kind)} {kind}" for kind in dict.fromkeys(model.layers))
    automatic = next(name for name, dtype in DTYPES.items() if dtype == train_step.ops.dtype)
    print(f"device: {train_step.ops.description}, {recipe.config.dtype.replace('auto', automatic)}")
    if train_step.optimizer.collectives:
        print(
            f"ranks: {train_step.group.size}, each with {train_step.shape[0]} of a batch's {train.batch_size} sequences"
        )
    print(f"model: {train_step.network.parameters.count:,} parameters in {kinds} layers of width {model.d_model}")
    if (head := recipe.config.head).task:
        extent = f"of {head.horizon} steps" if head.horizon else f"for each {head.per}"
        print(f"head: {head.task} {extent}, with {head.inputs} in and {head.outputs} out")
    if recipe.config.finetune != EVERYTHING:
        learned = sum(math.prod(entry.shape) for entry in train_step.network.parameters.learned.values())
        adapted = sum(bool(entry.format.factors) for entry in train_step.network.parameters.entries.values())
        print(f"finetune: {learned:,} parameters learn" + (f", with LoRA on {adapted} matrices" if adapted else ""))
    if recipe.overruled:
        print(f"note: the model is that of {recipe.config.init!r}, which overrules {', '.join(recipe.overruled)}")
    steps = f"{train.steps:,}" if counted or not train.epochs else "each"
    cause = f", for train.epochs={train.epochs:g}" if train.epochs else ""
    print(f"steps: {steps} of {train.step_tokens:,} tokens{cause}")
    if counted and train.epochs and train.steps < FEW_STEPS:
        print("note: for more steps from so little data, lower 'train.seq_len' or 'train.batch_size'")
    if train.recompute == "auto":
        print(f"recompute: {train_step.recompute}")
