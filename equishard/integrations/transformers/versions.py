"""What we assume of the private methods of transformers' Trainer. It is checked when a class is made."""

from transformers import Trainer

from equishard.integrations.assumptions import Assumptions, check_assumptions

TRAINER: Assumptions = {
    "__init__": ("create_accelerator_and_postprocess", "_move_model_to_device", "callback_handler"),
    "train": ("resume_from_checkpoint", "_load_from_checkpoint"),
    "_prepare_for_training": ("create_optimizer", "prepare", "_load_optimizer_and_scheduler"),
    "_inner_training_loop": ("_run_epoch", "_finalize_training"),
    "_run_epoch": (
        "training_step",
        "optimizer_step_was_skipped",
        "_load_rng_state",
        "get_batch_samples",
        "trial",
        "epochs_trained",
        "_maybe_log_save_evaluate",
    ),
    "_maybe_log_save_evaluate": ("_globalstep_last_logged", "_save_checkpoint"),
    "_get_dataloader": ("prepare",),
    "training_step": ("inputs", "backward"),
    "_clip_grad_norm": ("clip_grad_norm_",),
    "_get_grad_norm": ("clip_grad_norm_",),
    "evaluation_loop": ("prediction_step", "_models", "prepare_model"),
    "_save_checkpoint": (
        "save_model",
        "_save_optimizer_and_scheduler",
        "_save_rng_state",
        "_get_output_dir",
        "_push_from_checkpoint",
    ),
    "save_model": ("_save",),
    "_save": ("output_dir", "state_dict"),
    "_finalize_training": ("_load_best_model",),
}


def check_transformers() -> None:
    check_assumptions("transformers", Trainer, TRAINER)
