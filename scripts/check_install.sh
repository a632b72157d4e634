#!/usr/bin/env bash
# Installs heldout as a user would, with no extras, from a built wheel or from git (HEAD), and uses
# it from a folder that has its own data.py and trainer.py. Then installs an extra by the command
# that heldout names for it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv venv
case ${1:-wheel} in
  wheel)
    git clone --quiet "$root" source
    venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
    package=$(echo dist/*.whl)
    ;;
  git) package=git+file://$root ;;
  *) echo "usage: $0 [wheel|git]" >&2 && exit 2 ;;
esac
venv/bin/pip install --quiet --constraint "$root/constraints.txt" "$package"

mkdir work && cd work
echo 'raise SystemExit("heldout imported a module of the user")' | tee data.py > trainer.py
export PATH=$scratch/venv/bin:$PATH HELDOUT_CACHE=$scratch/cache CUDA_VISIBLE_DEVICES=""
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
short=(training.train_iters=6 training.exit_interval=2 training.log_interval=1)
port=$(python -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])')
heldout demo "${short[@]}"
timeout 300 torchrun --master-addr 127.0.0.1 --master-port "$port" --nproc-per-node 2 \
  -m heldout.trainer train runs/demo/demo.yaml "${short[@]}"
heldout train runs/demo/demo.yaml "${short[@]}"
rm runs/demo/report.html
heldout report runs/demo
[[ -s runs/demo/report.html && $(grep -c '"kind": "train"' runs/demo/metrics.jsonl) == 6 ]]

# LoRA on conversations, from a pretrained folder to both kinds of export, without transformers.
python -c 'import importlib.util as u; assert not u.find_spec("transformers")'
heldout export runs/demo base
for n in {1..20}; do echo "{\"prompt\": \"$n + 1?\", \"completion\": \"$((n + 1))\"}"; done > chats.jsonl
echo '{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}assistant: {% endif %}' > chat.jinja
tune=(train "$root/recipes/fine-tuning.yaml" model.from_pretrained=base data.seq_len=128
  data.train.chat_template=chat.jinja validation.samples.max_new_tokens=8)
heldout "${tune[@]}" validation.tasks.arc_easy=null
heldout export runs/fine-tuning tuned
heldout export runs/fine-tuning adapter --adapter
[[ -s tuned/model.safetensors && -s adapter/adapter_model.safetensors ]]

# heldout is not on PyPI, so only a real install shows that the command in the message works.
score=(eval model.from_pretrained=tuned model.implementation=transformers data.seq_len=128
  validation.sets.chats=chats.jsonl)
refusal=$(! heldout "${score[@]}" 2>&1)
install=$(grep -o 'install it with `[^`]*' <<< "$refusal" | cut -d '`' -f 2)
PIP_CONSTRAINT=$root/constraints.txt bash -c "$install --quiet"
heldout "${score[@]}"
echo "The ${1:-wheel} install works."
