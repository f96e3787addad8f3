"""Makes a video with diffusers. The default model needs a GPU."""

import argparse
from typing import Any

import torch
from diffusers import WanPipeline
from diffusers.utils import export_to_gif

import wavepair
from wavepair.plugins.diffusers import enable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    parser.add_argument("--precision", default="native", help="or int8, fp8, mxfp6, mxfp4")
    parser.add_argument("--density", type=float, help="such as 0.25, for sparse attention")
    parser.add_argument("--shape", type=int, nargs=3, default=(81, 480, 832), help="frames, H, W")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--output", default="ferry.gif")
    arguments = parser.parse_args()

    dtypes = {"default": torch.bfloat16, "vae": torch.float32}
    pipeline: Any = WanPipeline.from_pretrained(arguments.model, torch_dtype=dtypes)
    pipeline.to("cuda" if torch.cuda.is_available() else "cpu")
    enable(pipeline, arguments.precision, arguments.density)

    frames, height, width = arguments.shape
    [video] = pipeline(
        "A ferry crossing a calm sound at dusk",
        num_frames=frames,
        height=height,
        width=width,
        num_inference_steps=arguments.steps,
        output_type="pil",
    ).frames
    print(f"Wrote {export_to_gif(video, arguments.output, fps=16)}; calls: {wavepair.stats()}")


if __name__ == "__main__":
    main()
