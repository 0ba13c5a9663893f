"""A tiny seeded vision model whose output depends strongly on the image, and chats for it."""

import base64
import io
import json
import random
import shutil

from rig.model import HIDDEN

SIDE, PATCH, WIDTH = 32, 2, 64
IMAGE_TOKENS = (SIDE // PATCH) ** 2
# The processor's tokens take the place of spare ones, so that the vocabulary keeps its size.
RENAMED = {
    "<repo_name>": "<image>",
    "<reponame>": "<fake_token_around_image>",
    "<file_sep>": "<end_of_utterance>",
}
TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<image>' }}"
    "{% endfor %}{% endfor %} Answer:"
)


def write_vision_model(folder, llama):
    """The Llama, behind a tower that only embeds patches. Idefics 3 runs without torchvision.

    Its config names no image token, so only its processor knows which that is.
    """
    shutil.copytree(llama, folder)
    _add_tower(folder / "model.safetensors")
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for spare, name in RENAMED.items():
            text = text.replace(spare, name)
        path.write_text(text)
    files = {
        "config.json": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "pad_token_id": 0,
            "scale_factor": 1,
            "text_config": json.loads((folder / "config.json").read_text()),
            "vision_config": {
                "hidden_size": WIDTH,
                "image_size": SIDE,
                "intermediate_size": WIDTH,
                "num_attention_heads": 1,
                "num_hidden_layers": 1,
                "patch_size": PATCH,
            },
        },
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "max_image_size": {"longest_edge": SIDE},
            "size": {"longest_edge": SIDE},
        },
        "processor_config.json": {
            "processor_class": "Idefics3Processor",
            "image_seq_len": IMAGE_TOKENS,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def _add_tower(path):
    import torch
    from safetensors.torch import load_file, save_file

    generator = torch.Generator().manual_seed(2)
    weights = {
        name.replace("model.", "model.text_model."): weight.clone()
        for name, weight in load_file(path).items()
    }
    patches = torch.randn(WIDTH, 3, PATCH, PATCH, generator=generator)
    patches -= patches.mean((1, 2, 3), keepdim=True)  # All noise is equally bright.
    projection = torch.randn(HIDDEN, WIDTH, generator=generator) / WIDTH**0.5
    tower = {
        "vision_model.embeddings.patch_embedding.weight": patches,
        "vision_model.embeddings.patch_embedding.bias": torch.zeros(WIDTH),
        "vision_model.embeddings.position_embedding.weight": torch.zeros(IMAGE_TOKENS, WIDTH),
        "vision_model.post_layernorm.weight": torch.ones(WIDTH),
        "vision_model.post_layernorm.bias": torch.zeros(WIDTH),
        "connector.modality_projection.proj.weight": projection,
    }
    # vLLM 0.36 needs a layer. With all its weights zero, it passes its input on.
    attention = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")]
    for part in "layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2", *attention:
        shape = (WIDTH,) if "norm" in part else (WIDTH, WIDTH)
        tower[f"vision_model.encoder.layers.0.{part}.weight"] = torch.zeros(shape)
        tower[f"vision_model.encoder.layers.0.{part}.bias"] = torch.zeros(WIDTH)
    weights |= {f"model.{name}": weight.bfloat16() for name, weight in tower.items()}
    save_file(weights, path)


def chat(question, image_seed):
    """A question and an image of noise. The prompt's tokens follow from the question alone."""
    from PIL import Image

    pixels, png = random.Random(image_seed).randbytes(3 * SIDE * SIDE), io.BytesIO()
    Image.frombytes("RGB", (SIDE, SIDE), pixels).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "text", "text": question}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]
