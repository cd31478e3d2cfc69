"""Generate text, score a file or predict from a table. Results go to standard output, and all else to stderr."""

import argparse
import io
import os
import sys
import typing
from collections.abc import Sequence
from typing import NoReturn

from mamba_rt.api.arguments import KINDS
from mamba_rt.checkpoint import Dialect
from mamba_rt.cli import plain_errors, predict, prompts
from mamba_rt.cli.malloc import keep_freed_memory
from mamba_rt.cli.session import Session, load_model
from mamba_rt.engine.inference import BATCH_SIZE
from mamba_rt.engine.request import SamplingParams
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.version import __version__


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def parser() -> Parser:
    made = Parser(description=__doc__, allow_abbrev=False)
    made.add_argument("model", help="a model folder, or its name on the Hugging Face Hub")
    made.add_argument("--version", action="version", version=f"mamba-rt {__version__}")

    add = made.add_argument_group("what to do (by default, continue standard input)").add_mutually_exclusive_group()
    add.add_argument("--prompt", metavar="TEXT", help="continue this text")
    add.add_argument("--prompts", metavar="FILE", help="continue each line or record; - is standard input")
    add.add_argument("--interactive", action="store_true", help="take turns; the model remembers them all")
    add.add_argument("--score", metavar="FILE", help="print a text's loss, perplexity and bits per byte")
    add.add_argument("--predict", metavar="FILE", help="write CSV with a forecast or the other predictions for a table")
    add.add_argument("--save-model", metavar="FOLDER", help="save the model as loaded, such as with --quantize")

    flag = made.add_argument_group("chat").add_argument
    flag("--chat", action="store_true", help="talk to the model through its template; also with --prompt or --prompts")
    flag("--system", metavar="TEXT", help="with --chat, the system message")

    flag = made.add_argument_group("sampling").add_argument
    flag("--max-tokens", default=200, metavar="N", help="new tokens for each prompt (default: 200)")
    flag("--temperature", default=1.0, metavar="T", help="0 is greedy (default: 1)")
    flag("--top-k", default=0, metavar="K", help="draw from the K likeliest tokens")
    flag("--top-p", default=1.0, metavar="P", help="draw from the likeliest tokens that add up to P")
    flag("--min-p", default=0.0, metavar="P", help="draw from tokens at least P times as likely as the best")
    flag("--repetition-penalty", default=1.0, metavar="R", help="above 1, lowers tokens that the text already has")
    flag("--presence-penalty", default=0.0, metavar="P", help="lowers the logit of each token that the output has")
    flag("--frequency-penalty", default=0.0, metavar="F", help="the same, once for each time that it has the token")
    flag("--seed", metavar="N", help="the same seed gives the same text (default: a random one)")
    flag("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    flag("--ignore-eos", action="store_true", help="go on past the model's end-of-text token")

    flag = made.add_argument_group("input and output").add_argument
    flag("--json", action="store_true", help="write a line of JSON for each result")
    flag("--logprobs", action="store_true", help="--json, with each new token's log-probability")
    flag("--no-echo", action="store_true", help="do not write --prompt ahead of what follows it")
    flag("--state", metavar="FILE", help="start from a saved state")
    flag("--save-state", metavar="FILE", help="save the state after the prompt and what follows it")
    flag("--window", metavar="N", help="with --score, start afresh every N tokens")
    flag("--batch-size", default=BATCH_SIZE, metavar="N", help=f"prompts decoded at a time (default: {BATCH_SIZE})")
    flag("--dialect", choices=typing.get_args(Dialect), help="with --save-model, the layout (default: mamba-ssm)")

    flag = made.add_argument_group("with --predict").add_argument
    flag("--plot", metavar="FILE", help="also draw the predictions, as .png, .svg or .pdf")
    flag("--time-format", metavar="FORMAT", help="how the table spells its times, such as %%d/%%m/%%Y")
    flag("--decimal", choices=["point", "comma"], help="the table's decimal mark")

    add_model_flags(made)
    return made


def add_model_flags(made: Parser) -> None:
    """Those that `load_model` reads."""
    flag = made.add_argument_group("the model").add_argument
    flag("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    flag("--dtype", default="auto", help="auto (bf16 on a GPU, f32 on the CPU), f32, tf32, bf16, f16 or f64")
    flag("--gemm", default="deterministic", help="on a GPU: deterministic (the default), cublas or cublas-pedantic")
    flag("--quantize", metavar="FORMAT", help="round the projections to int8, fp8 or int4 while loading")
    flag("--adapter", metavar="NAME", help="a LoRA adapter in PEFT's format: a folder or a Hub name")
    flag("--tokenizer", metavar="NAME", help="in place of the model's own: bytes, a file, a folder or a Hub name")
    flag("--no-bos", action="store_true", help="do not open a text with the tokenizer's opening token")
    flag("--a-activation", metavar="NAME", help="heavy_tail or softplus, for a Mamba-3 checkpoint that does not say")


def main(argv: Sequence[str] | None = None) -> None:
    options = parser().parse_args(argv)
    if sys.stdout is None:
        sys.exit("error: standard output is closed")
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # a closed one reads as empty
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    keep_freed_memory()
    with plain_errors():
        sampling = _checked(options)
        if options.predict is not None:
            predict.run(options)
        elif options.save_model is not None:
            load_model(options).save(options.save_model, options.dialect or "mamba-ssm")
        elif options.score is not None:
            documents = prompts.read_documents(options.score)
            Session(options, sampling).score(documents)
        elif options.prompts is not None:
            lines, is_json = prompts.read_lines(options.prompts)
            Session(options, sampling).continue_lines(lines, is_json)
        elif options.chat and options.prompt is None:
            Session(options, sampling).chat()
        elif options.interactive or (options.prompt is None and sys.stdin.isatty()):
            Session(options, sampling).converse()
        else:
            text = prompts.read_text("-") if options.prompt is None else _typed(options.prompt)
            if not prompts.checked(text, "the prompt"):
                raise MambaError("the prompt is empty")
            Session(options, sampling).continue_text(text)


def _checked(options: argparse.Namespace) -> SamplingParams:
    """Refuses bad options before the model loads."""
    options.batch_size = schema.convert(schema.Count, options.batch_size, "--batch-size")
    options.window = schema.convert(schema.Count | None, options.window, "--window")
    options.json |= options.logprobs
    options.stop = [_typed(stop) for stop in options.stop]
    predict.check_options(options)
    if options.window and options.score is None:
        raise MambaError("--window goes with --score")
    if options.dialect and options.save_model is None:
        raise MambaError("--dialect goes with --save-model")
    if options.system is not None:
        if not options.chat:
            raise MambaError("--system goes with --chat")
        options.system = prompts.checked(_typed(options.system), "--system")
    for key in ("score", "predict", "save_model", "state", "save_state"):
        if options.chat and getattr(options, key) is not None:
            raise MambaError(f"--chat does not go with --{key.replace('_', '-')}")
    if options.save_model is not None and (not options.save_model or _same_folder(options.model, options.save_model)):
        raise MambaError("--save-model must name a folder other than the model's own, whose weights would be lost")
    if options.save_state is not None:
        if options.prompts is not None or options.score is not None or options.save_model is not None:
            raise MambaError("--save-state goes with one prompt or with --interactive")
        if os.path.isdir(options.save_state) or not os.path.isdir(os.path.dirname(options.save_state) or "."):
            raise MambaError(f"--save-state must name a file in a folder that exists, not {options.save_state!r}")
    flags = {prompts.SETTINGS[key]: key for key in prompts.SETTINGS if key in options}
    return SamplingParams(
        **{
            name: schema.convert(KINDS[name], getattr(options, key), "--" + key.replace("_", "-"))
            for name, key in flags.items()
        }
    )


def _same_folder(a: str, b: str) -> bool:
    return os.path.realpath(os.path.expanduser(a)) == os.path.realpath(os.path.expanduser(b))


def _typed(argument: str) -> str:
    """In an ASCII locale, Python hands over an argument's UTF-8 as escapes."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")
