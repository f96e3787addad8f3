"""A vLLM platform for the official wheel, which has no CPU extension, on a CPU."""


def platform():
    return "vllm_on_cpu.device.Platform"
