#!/usr/bin/env bash
# Makes a video with SGLang. Needs a GPU. Usage: [BACKEND=wavepair_fp8] sglang_generate.sh [MODEL [FLAG...]]
exec sglang generate --model-path "${1:-Wan-AI/Wan2.1-T2V-1.3B-Diffusers}" \
    --attention-backend "${BACKEND:-wavepair}" --prompt "A ferry crossing a calm sound at dusk" \
    --save-output "${@:2}"
