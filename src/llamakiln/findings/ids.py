"""Every cause that a finding can name. Scripts match on these, so none is ever taken away."""

from typing import Literal

CauseId = Literal[
    # toolchain.toml
    "toolkit-not-found", "toolkit-incomplete", "toolkit-mixed", "toolkit-too-old",
    "toolkit-shadowed", "toolkit-miscompiles", "arch-unsupported-by-toolkit",
    "arch-native-without-gpu", "host-compiler-too-new", "host-compiler-incompatible",
    "glibc-too-new", "compiler-not-found", "driver-stub-missing", "conda-toolchain",
    # build.toml
    "cmake-too-old", "dependency-missing", "build-out-of-memory", "disk-full", "stale-build-dir",
    "patch-conflicts", "option-ignored", "program-unknown", "server-not-built",
    "emitted-code-mismatch", "build-altered", "web-ui-failed",
    # host.toml
    "library-missing", "cpu-illegal-instruction", "cpu-wrong-architecture", "host-out-of-memory",
    "flag-invalid", "port-in-use", "rpc-worker-failed", "glibc-too-old", "address-invalid",
    "preset-invalid",
    # device.toml
    "no-kernel-image", "ptx-too-new", "driver-too-old", "driver-mismatch", "no-gpu-visible",
    "gpu-out-of-memory", "gpu-kernel-fault", "gpu-hang", "gpu-lost", "driver-unknown",
    "runs-by-jit", "gpu-hidden", "no-layers-offloaded", "split-mismatch", "split-mode-unsupported",
    "kernel-not-built",
    # model.toml
    "model-file-missing", "model-file-bad", "model-arch-unknown", "model-quant-unknown",
    "mmproj-mismatch", "kv-type-unsupported", "draft-model-failed", "override-unused",
    # serving.toml
    "context-exceeded", "chat-template-failed", "grammar-failed", "request-failed",
    "assertion-failed", "server-hang", "output-garbage",
    # own.toml
    "cancelled", "editor-failed", "fix-missing", "internal-error", "machine-on-paper",
    "name-invalid", "name-taken", "no-terminal", "on-paper", "option-invalid", "usage",
    "file-invalid", "file-missing", "file-unreadable", "file-unsupported", "format-too-new",
    "permission-denied", "system-error", "arch-list-invalid", "arch-older-than-card",
    "ccache-missing", "compression-off", "cpu-build-possible", "gpu-unknown", "recipe-unknown",
    "release-unknown", "toolkit-newer-than-driver", "patch-invalid", "patch-unknown",
    "range-invalid", "range-too-long", "ref-invalid", "ref-unknown", "revision-unknown",
    "source-invalid", "source-missing", "source-unreachable", "work-left-behind", "archive-invalid",
    "build-does-not-start", "build-in-use", "build-missing", "build-referenced",
    "device-code-other", "log-missing", "no-cuda-code", "no-earlier-build", "nvidia-library",
    "result-not-kept", "toolkit-tag", "binary-adopted", "binary-not-adopted", "export-dropped",
    "export-unsupported", "export-usage", "import-assumed", "import-cut-off", "import-dropped",
    "import-unsupported", "import-windows", "profile-changed", "profile-invalid", "profile-missing",
    "profile-running", "secret-left-out", "secret-put-away", "already-running",
    "build-without-cuda", "card-order-assumed", "fit-unknown", "gave-up-to-fit", "flag-translated",
    "flags-unread", "fork-chosen",
    "key-exposed", "left-to-llama-cpp", "memory-inexact", "model-not-downloaded", "open-to-network",
    "rpc-unauthenticated", "setting-overridden", "split-too-long", "stray-settings",
    "stray-variable", "supervisor-failed", "worker-memory-unknown", "cpu-fallback", "crash-loop",
    "gpu-memory-low", "gpu-throttled", "key-invalid", "key-needed", "router-idle",
    "server-ambiguous", "server-ended", "server-failed", "server-missing", "server-nonsense",
    "server-silent", "server-stalled", "server-stopped", "server-timeout", "server-unreachable",
    "sleep-hides-work", "sleep-unknown", "slots-off", "url-invalid", "card-served", "consequence",
    "last-good-build", "log-empty", "memory-free-now", "unknown", "bisect-ends", "bisect-in-doubt",
    "judge-failed", "nothing-to-resume", "nothing-to-save", "outcome-missing",
    "server-not-restored", "server-paused", "server-restored", "server-running", "trial-too-slow",
    "trials-busy", "unfinished", "https-missing", "web-ui-missing", "nccl-missing",
    "download-failed", "download-damaged", "toolchain-unavailable", "toolchain-missing",
    "toolchain-in-use", "source-stale", "newer-line",
    "faster-settings", "margin-not-kept", "model-too-large", "prompt-cache-too-large",
    "slower-than-forecast", "server-not-started", "server-not-stopped", "build-failed-here",
    "hub-failed", "hub-ignores-ranges", "hub-rate-limited", "hub-token-invalid", "hub-unreachable",
    "quant-missing", "quant-unsuited", "repository-gated", "repository-invalid",
    "repository-missing", "repository-without-gguf",
    "group-invalid", "group-missing", "profile-in-group", "router-unsupported", "router-shares",
    "key-borrowed", "member-crashed", "memory-held", "swap-busy", "systemd-missing",
    "systemd-failed", "lingering-off", "folder-assumed", "client-unsupported",
    "built-in-full", "tailoring-untried", "work-cut-off",
]  # fmt: skip
