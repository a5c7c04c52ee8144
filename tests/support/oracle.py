"""llama.cpp's own account of a model's memory, with RPC workers standing in for cards."""

import random

from llamakiln.fitting.evidence import _ask_fit_params
from llamakiln.fitting.memory import _workload
from llamakiln.machine.detect import detect_gpus
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.text import MIB


def random_profiles(model, workers, count):
    draw = random.Random(model.name)
    for _ in range(count):
        devices, cache = draw.randint(1, 3), draw.choice(["f16", "q8_0", "q5_1", "q4_0"])
        flags = ["-ot token_embd=CPU", r"-ot 'blk\.\d*[13]\.ffn_up=CPU'", "--swa-full", "-nkvo"]
        flags += ["-ncffn 3", "-ub 2048", f"-ot 'attn_q=RPC0[{workers[devices - 1]}]'"]
        yield Profile(
            model=str(model),
            rpc=workers[:devices],
            tensor_split=[draw.choice([0.3, 1, 2, 7]) for _ in range(devices)],
            context=draw.choice([300, 10000, 32768, 100001]),
            parallel=draw.choice([1, 3, 8]),
            gpu_layers=draw.choice(["all", "all", 0, 1, 9]),
            flash_attention="off" if cache == "f16" and draw.random() < 0.5 else "on",
            cache_type_k=cache,
            cache_type_v=cache,
            cpu_moe_layers=draw.choice([0, 5]),
            args=" ".join(draw.sample(flags, draw.randint(0, 2))),
        )


def agrees_with_the_oracle(model, workers, build):
    for profile in random_profiles(model, workers, 6):
        workload = _workload(profile, detect_gpus(), build, probe=False)
        predicted = workload.estimate()
        assert predicted.exact
        assert [
            (use.weights // MIB, use.context // MIB) for use in _ask_fit_params(workload, predicted)
        ] == [
            (use.weights // MIB, use.context // MIB) for use in (*predicted.devices, predicted.host)
        ], profile
