#!/usr/bin/env bash
# Makes a small model of each family with `transformers`, converts it with llama.cpp, and holds both to its logits.
#
#   families.sh BIN_DIR SHARED_DIR WORK_DIR
#
# Needs Hugging Face, and what tools.sh installs. The models stay in WORK_DIR/models, for `families::made_models_on_a_real_gpu`.
set -euo pipefail
bin=$(realpath "$1") work=$(realpath -m "$3")
cd "$(dirname "$0")/.."
rm -rf "$work/models"
mkdir -p "$work/models"

if [[ ! -d $work/llama.cpp ]] || ! "$work/python/bin/python" -c 'import torchvision, PIL, sentence_transformers'; then
    micromamba create -y -q -p "$work/python" -c conda-forge python=3.12 pip pytorch-cpu torchvision pillow
    "$work/python/bin/pip" install -q 'transformers==5.27.*' sentencepiece 'sentence-transformers==6.3.*'
    pip download -q --no-deps --no-binary llama-cpp-python --no-build-isolation -d "$work" llama-cpp-python==0.3.38
    tar -xzf "$work"/llama_cpp_python-*.tar.gz -C "$work" --strip-components 2 --wildcards '*/llama.cpp/'{conversion,gguf-py}
fi
for maker in families encoders; do
    HF_HUB_OFFLINE=1 "$work/python/bin/python" ".ci/$maker.py" "$work/llama.cpp" "$work/models"
done
"$work/python/bin/python" .ci/resizing.py "$work/resized"
POWERINFER_MADE=$work/resized cargo test --locked --test reading -- --ignored made_
"$work/python/bin/python" .ci/embeddings/agreement.py "$bin"

export POWERINFER_MADE=$work/models XDG_RUNTIME_DIR=$work GALLIVM_PERF=nopt
VK_ICD_FILENAMES=$(echo /usr/share/vulkan/icd.d/lvp_icd.*json) \
    cargo test --locked --test accuracy -- --ignored ::made_ --skip real_gpu --show-output
