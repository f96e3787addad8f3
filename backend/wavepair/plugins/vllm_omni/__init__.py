"""vllm-omni: adds our names to its closed list of diffusion backends."""

from wavepair.plugins import integration


def register() -> None:
    """The entry point."""
    with integration.registration("vllm-omni"):
        from vllm_omni.diffusion.attention.backends import registry

        for name in integration.PRECISION_OF:
            member = integration.add_member(registry.DiffusionAttentionBackendEnum, name)
            registry.register_diffusion_backend(member, f"{__name__}.backend.{name}")
