"""What we assume of the private methods of transformers' Trainer and of TRL. It is checked when a class is made."""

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

TRL: dict[str, Assumptions] = {
    "SFTTrainer": {"__init__": ("add_fused_lm_head",), "compute_loss": ("log_probs", "label_mask", "loss_type")},
    "DPOTrainer": {
        "__init__": ("add_fused_lm_head", "ref_model", "prepare_model"),
        "_precompute_ref_logps": ("compute_ref_log_probs", "prepare"),
    },
    "GRPOTrainer": {
        "__init__": ("add_fused_lm_head", "ref_model", "prepare_model", "generation_batch_size"),
        "_calculate_rewards": ("inputs", "prompts", "completions", "completion_ids_list", "gather", "environments"),
        "_generate_single_turn": ("generate",),
    },
}


def check_transformers() -> None:
    check_assumptions("transformers", Trainer, TRAINER)


def check_trl(cls: type) -> None:
    check_assumptions("trl", cls, TRL.get(cls.__name__, {}))
