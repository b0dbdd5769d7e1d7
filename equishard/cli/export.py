"""Turn a checkpoint, ours or DeepSpeed's, into a Hugging Face folder."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from equishard.cli.plan_flags import byte_count
from equishard.errors import EquishardError

if TYPE_CHECKING:
    from equishard.checkpoint import Contents, Lazy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a folder written by equishard or by DeepSpeed ZeRO")
    add("out", type=Path, metavar="OUT", help="the folder that gets config, tokenizer and safetensors")
    add(
        "--dtype",
        choices=("fp32", "bf16", "fp16", "fp64"),
        help="the dtype of the weights (default fp32, or 16 bits if quantised)",
    )
    add("--merge", action="store_true", help="add a LoRA adapter to the base weights, rather than write it alone")
    add(
        "--model",
        metavar="NAME|DIR",
        help="where to find the tokenizer, and any config or base weights that are absent",
    )
    add("--file-size", type=byte_count, default="5GB", metavar="SIZE", help="the maximum size of a file (default 5GB)")


def _read(folder: Path, model: str | None) -> "Contents[Lazy]":
    from equishard.checkpoint import is_checkpoint, read_checkpoint
    from equishard.checkpoint.hub import read_model_info

    if is_checkpoint(folder) or not any([*folder.glob("*_states.pt"), *folder.glob("*/*_states.pt")]):
        contents = read_checkpoint(folder, optimizers=False)
    else:
        from equishard.backends.torch.checkpoint.deepspeed import read_deepspeed

        contents = read_deepspeed(folder)
        root = folder.resolve().parent if any(folder.glob("*_states.pt")) else folder.resolve()
        near = (str(place) for place in (folder, root, root.parent) if (place / "config.json").is_file())
        model = model or next((place for place in near if "model_type" in (read_model_info(place).config or {})), None)
    if model is not None:
        info = read_model_info(model)
        if contents.model.config:
            contents.model.source = info.source
        elif info.config:
            info.tied = None if info.config.get("tie_word_embeddings", True) else []
            info.adapter, contents.model = contents.model.adapter, info
        else:
            raise EquishardError(f"--model {model} has no config.json. Name the model that was trained.")
    return contents


def run(args: argparse.Namespace) -> int:
    from equishard.checkpoint import export_folder

    contents = _read(args.checkpoint, args.model)
    if args.merge and contents.omitted and contents.model.adapter:
        from equishard.research.train.lora_base import with_base_weights

        contents = with_base_weights(contents, args.model)
    with warnings.catch_warnings(record=True) as caught:
        export_folder(args.out, contents, dtype=args.dtype, merge=args.merge, file_size=args.file_size)
    notes = [str(warning.message) for warning in caught]
    if not contents.model.config and not contents.model.adapter:
        notes.append("The export has only weights. For a Hugging Face model, add its config with --model NAME|DIR.")
    for note in notes:
        print(f"equishard: {note}", file=sys.stderr)
    print(f"Exported {args.checkpoint} to {args.out}.")
    return 0
