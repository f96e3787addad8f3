#!/usr/bin/env bash
# Serves an LLM with SGLang. Needs a GPU. Usage: [BACKEND=wavepair_fp8] sglang_serve.sh [MODEL [FLAG...]]
exec sglang serve --model-path "${1:-Qwen/Qwen3-8B}" --attention-backend "${BACKEND:-wavepair}" \
    --host 127.0.0.1 "${@:2}"
