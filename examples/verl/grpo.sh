#!/usr/bin/env bash
# GRPO in verl, with a quantized actor and a quantized vLLM on the same GPUs.
# Further arguments go to verl, and override these.
set -euo pipefail

MODEL=${MODEL:-Qwen/Qwen3-8B}
DATA=${DATA:-$HOME/data/gsm8k}
GPUS=${GPUS:-8}
RECIPE=${RECIPE:-int4_w4a16}
LAYOUT=${LAYOUT:-compressed-tensors}

QEXPORT=(
    actor_rollout_ref.model.external_lib=qexport.integrations.verl
    +actor_rollout_ref.model.override_config.qexport_recipe="$RECIPE"
    +actor_rollout_ref.model.override_config.qexport_layout="$LAYOUT"
)

# The actor stays in bf16, and verl corrects for the rollouts' other policy.
if [[ -n ${ROLLOUT_ONLY:-} ]]; then
    QEXPORT+=(
        +actor_rollout_ref.model.override_config.qexport_rollout_only=True
        algorithm.rollout_correction.rollout_is=token
    )
fi

if [[ ${TRAINER:-fsdp2} == megatron ]]; then
    ACTOR=(
        model_engine=megatron
        actor_rollout_ref.actor.megatron.tensor_model_parallel_size="${TP:-2}"
        actor_rollout_ref.actor.megatron.param_offload=True
        actor_rollout_ref.actor.megatron.optimizer_offload=True
    )
else
    ACTOR=(
        actor_rollout_ref.actor.strategy="${TRAINER:-fsdp2}"
        actor_rollout_ref.actor.fsdp_config.optimizer_offload=True
        actor_rollout_ref.ref.strategy="${TRAINER:-fsdp2}"
    )
fi

exec "${PYTHON:-python3}" -m verl.trainer.main_ppo "${QEXPORT[@]}" "${ACTOR[@]}" \
    algorithm.adv_estimator=grpo \
    data.train_files="$DATA/train.parquet" \
    data.val_files="$DATA/test.parquet" \
    data.train_batch_size=256 \
    data.max_prompt_length=512 \
    data.max_response_length=1024 \
    actor_rollout_ref.model.path="$MODEL" \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.actor.ppo_mini_batch_size=64 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=16 \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=5 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.6 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16 \
    trainer.nnodes=1 \
    trainer.n_gpus_per_node="$GPUS" \
    trainer.logger='[console]' \
    trainer.save_freq=20 \
    trainer.total_epochs=1 \
    "$@"
