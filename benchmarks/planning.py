"""Time and peak memory of `lightning-mixedprec plan` for a 70 B Llama config on 512 ranks, imports included.

python benchmarks/planning.py
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
MOST_SECONDS, MOST_BYTES = 15, 1e9


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lightning_mixedprec.cli", "plan", folder, "--ranks", "512"], check=True)
        seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"\n{seconds:.1f} s, of which {usage.ru_utime + usage.ru_stime:.1f} s on a CPU (target: under {MOST_SECONDS} s)"
    )
    print(f"{peak / 1e9:.2f} GB at the peak (target: under {MOST_BYTES / 1e9:g} GB)")
    return int(seconds >= MOST_SECONDS or peak >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
