"""A vLLM platform plugin with which Ray's executor accepts the CPU build."""


def install(folder):
    """Makes the plugin visible to any Python that has this folder on its path."""
    (info := folder / "ray_platform-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: ray-platform\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nray = {__name__}:choose\n")
    return folder


def choose():
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.ray_device_key = "GPU"  # The raylets are told that they have one each.
    return "vllm.platforms.cpu.CpuPlatform"
