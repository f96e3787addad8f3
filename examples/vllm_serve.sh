#!/usr/bin/env bash
# Serves an LLM with vLLM. Needs a GPU. Usage: [BACKEND=wavepair_fp8] vllm_serve.sh [MODEL [FLAG...]]
# Without --shutdown-timeout, vLLM kills its workers before they log their counts.
exec vllm serve "${1:-Qwen/Qwen3-8B}" --attention-backend "${BACKEND:-wavepair}" \
    --host 127.0.0.1 --shutdown-timeout 30 "${@:2}"
