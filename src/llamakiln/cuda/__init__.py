"""CUDA's own rules: architectures, releases, compatibility and fatbins."""

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
