"""Record the loss that transformers and PyTorch give on the pairs that finetune.py checks.

pip install torch transformers
python examples/record_first_loss.py
"""

import json
import zlib
from pathlib import Path

import docstrings
import torch
import transformers

model = transformers.AutoModelForCausalLM.from_pretrained(docstrings.MODEL).eval()
pairs = docstrings.load_pairs()
losses = {}
for batch_size in (4, 16):  # With and without --quick.
    tokens, labels = docstrings.tokenize_pairs(pairs[:batch_size])
    with torch.no_grad():
        output = model(torch.tensor(tokens).long(), labels=torch.tensor(labels).long())
    losses[zlib.crc32(repr(pairs[:batch_size]).encode())] = round(output.loss.item(), 6)

record = {
    "transformers": transformers.__version__,
    "torch": torch.__version__,
    "loss_by_text_checksum": losses,
}
Path(__file__).with_name("first_loss.json").write_text(json.dumps(record, indent=2) + "\n")
