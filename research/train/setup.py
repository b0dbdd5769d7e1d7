"""Everything that is settled and checked before any weights are loaded."""

import contextlib
import dataclasses
from pathlib import Path

from equishard.checkpoint.files import reporting
from equishard.errors import EquishardError
from equishard.pipeline import MICROBATCHES_PER_RANK
from equishard.research.train import builtin
from equishard.research.train.engine import Engine
from equishard.research.train.feed import Feed
from equishard.research.train.folder import RunFolder
from equishard.research.train.identity import check_same_model
from equishard.research.train.job import Job, Recipe, show
from equishard.research.train.resume import Resumed, find_checkpoint
from equishard.research.train.source import Source, open_source


class Setup:
    """The settings, the model's config and tokenizer, the data and the checkpoint. Writes only to `scratch`.

    Attributes:
        folder: None if a new numbered one is to be made. That of a resumed run is locked.
        rows: of one rank in one forward pass.
        notes: what the user should know.
    """

    def __init__(self, job: Job, engine: Engine, scratch: Path, cleanup: contextlib.ExitStack) -> None:
        self.job, self.engine = job, engine
        self.plan = dataclasses.replace(job.plan, mesh=engine.mesh)
        self.data_ranks = engine.mesh.size("replica", "data")
        recipe = job.recipe(self.data_ranks)
        folder = self.folder = RunFolder(job.out) if job.out else None
        self.resumed: Resumed | None = None
        if folder and job.saved:
            cleanup.callback(folder.close)
            engine.on_rank_zero(lambda: folder.open(resume=True) if folder.metrics.exists() else None)
            self.resumed = find_checkpoint(engine, folder, job.saved, job.resume_from)
        elif folder:
            engine.on_rank_zero(folder.check_unused)
        self.source = self._open_source(recipe, scratch)
        if not job.saved and "seq_len" not in job.given:
            recipe = dataclasses.replace(recipe, seq_len=min(recipe.seq_len, self.source.positions or recipe.seq_len))
        self.notes = [*self.source.notes, *self.source.check_length(recipe.seq_len)]
        stages = engine.mesh.pipeline
        default = MICROBATCHES_PER_RANK * stages if stages > 1 else 1
        self.micro_steps = job.micro_steps(recipe.batch, self.data_ranks, default)
        self.rows = -(-recipe.batch // (self.data_ranks * self.micro_steps))
        self.options = job.options
        if job.options.accumulate is None and self.micro_steps > 1:  # so that a resume needs no DeepSpeed config
            self.options = dataclasses.replace(job.options, accumulate=self.micro_steps)
        self.feed = Feed(job, engine, self.source, recipe, self.resumed, scratch)
        cleanup.callback(self.feed.batches.close)
        self.recipe = self.feed.recipe
        self.notes += self.feed.notes
        self._check_plan_independence()
        if job.deepspeed and job.deepspeed.ignored:
            self.notes.append(
                f"DeepSpeed settings ignored, as they have no effect here: {', '.join(job.deepspeed.ignored)}"
            )
        if folder and job.saved:
            self._check_resume(folder)

    def _open_source(self, recipe: Recipe, scratch: Path) -> Source:
        job, resumed = self.job, self.resumed
        try:
            with reporting(f"write the built-in model to {scratch}"):
                name = recipe.model or str(builtin.write_model(scratch, recipe.seed))
            source = open_source(name, recipe.tokenizer)
        except EquishardError as error:
            for setting in ("model", "tokenizer") if job.saved else ():
                if (place := getattr(recipe, setting)) and setting not in job.given and not Path(place).exists():
                    raise EquishardError(f"{error} If it has moved, add --{setting} and its new place.") from error
            raise
        if resumed and job.saved:
            if "model" not in resumed.extra and recipe.tokenizer and not job.saved.recipe.tokenizer:
                raise EquishardError("This run was started without --tokenizer. Resume it unchanged.")
            check_same_model(source, resumed.extra.get("model"), resumed.config)
            if resumed.extra.get("plain_template"):
                source.encoder.use_plain_template()
        # A resumed run keeps its batches. Checkpoints without this entry are of runs that packed.
        if (
            resumed.extra.get("packs", True)
            if resumed
            else not recipe.model or self.engine.process.separates_documents(source)
        ):
            return source
        note = "In this model the documents of a packed row would see each other, so each row has only one."
        return dataclasses.replace(source, packs=False, notes=[*source.notes, note])

    def _check_resume(self, folder: RunFolder) -> None:
        resumed, steps = self.resumed, self.recipe.steps
        if resumed is None:
            why = "The run" if self.job.resume_from == 0 else "The run stopped before its first checkpoint, so it"
            self.notes.append(f"{why} starts again from step 1.")
            return
        if resumed.step > steps:
            raise EquishardError(f"{folder.path} is already at step {resumed.step}. Raise --steps to continue.")
        if resumed.step < steps and not resumed.has_optimizer:
            raise EquishardError(
                f"{resumed.path} holds the last weights of a run without --save-every, and no optimizer state. "
                "Resume without --steps and --epochs to export them."
            )
        self.notes.append(f"Resumed from {resumed.path}.")
        if resumed.path != folder.checkpoint(resumed.step):
            self.notes.append("That checkpoint is outside the run's folder. Delete it once this run has finished.")
        if through := self.options.keep_through:
            self.notes.append(f"The run's first --keep is unknown, so checkpoints up to step {through} all stay.")

    def _check_plan_independence(self) -> None:
        """Refuse, or tell the user about, any setting under which the plan would change the result."""
        fills_rows = self.engine.process.fills_rows
        filler = -self.recipe.batch % self.data_ranks if fills_rows else 0
        balances = getattr(self.source.config.get_text_config(), "output_router_logits", False)
        if balances and not fills_rows and self.micro_steps > 1:
            self.notes.append("The balancing loss is that of the whole batch, which takes one more forward of it.")
        elif balances and fills_rows:
            remedy = None
            if filler or (self.micro_steps > 1 and self.plan.mesh.pipeline == 1):
                remedy = f"Use a --batch that divides by {self.data_ranks}, and --accumulate 1."
            elif self.recipe.epochs and self.data_ranks > 1:
                remedy = "Use --steps: the last batch of --epochs may need padding."
            if remedy:
                raise EquishardError(
                    "The router's balancing loss reads the whole batch, so padding or accumulation would change it. "
                    f"{remedy} --backend torch has no such limit."
                )
        if filler:
            self.notes.append(
                f"--batch {self.recipe.batch} does not divide by {self.data_ranks} data ranks, so {filler} unlabelled "
                "rows fill it: the result is the same, but their time is lost."
            )
        if self.source.has_dropout and self.recipe.dropout:
            self.notes.append("Dropout is on, and its masks differ from plan to plan.")
        elif self.source.has_dropout:
            self.notes.append("The model's dropout is off, so that every plan gives one result. --dropout keeps it.")

    def summary(self, folder: RunFolder) -> list[str]:
        """The lines with which a run starts."""
        recipe, options = self.recipe, self.options
        model = recipe.model or "a small built-in Llama over bytes"
        model += f" in {recipe.quantize}" if recipe.quantize else ""
        if recipe.lora:
            targets = show(recipe.lora_targets) if recipe.lora_targets else "every linear layer"
            model += f", with LoRA of rank {recipe.lora} and alpha {recipe.settings()['lora_alpha']:g} on {targets}"
        data = f"{recipe.data or 'the help topics of Python'}, {recipe.batch} × {recipe.seq_len} tokens a step"
        data += f" in {self.micro_steps} passes" if self.micro_steps > 1 else ""
        data += f", {recipe.steps} steps for --epochs {recipe.epochs}" if recipe.epochs else ""
        warmup = f" after {recipe.warmup} warm-up steps" if recipe.warmup else ""
        optimizer = [
            recipe.optimizer,
            f"lr {recipe.lr:g} ({recipe.schedule['kind'] if recipe.schedule else recipe.decay + warmup})",
            *(f"{name} {show(value)}" for name, value in recipe.optimizer_settings.items()),
            f"weight decay {recipe.weight_decay:g}",
            f"clipped at {recipe.max_grad_norm:g}" if recipe.max_grad_norm else "not clipped",
        ]
        lines = [f"model: {model}", f"data: {data}", f"optimizer: {', '.join(optimizer)}"]
        if self.feed.eval_data:
            split = f", split {options.eval_split}" if options.eval_split else ""
            every = f"every {options.eval_every} steps and " if options.eval_every else ""
            lines.append(f"evaluation: {self.feed.eval_data.path}{split}, {every}after the last step")
        saving = f", saving every {options.save_every} steps and keeping {options.keep}" if options.save_every else ""
        return [*lines, f"folder: {folder.path}{saving}"]
