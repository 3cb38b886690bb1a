"""Ask about a picture, and then ask again. Usage: picture.py [IMAGE [MODEL]]"""

import sys

from PIL import Image, ImageDraw

import tomlm


def red_circle() -> Image.Image:
    picture = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(picture).ellipse((260, 20, 380, 140), fill="red")
    return picture


image = sys.argv[1] if len(sys.argv) > 1 else red_circle()  # A path or a Pillow image.
with tomlm.load(sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-256M-Instruct") as model:
    question = [{"type": "image", "image": image}, {"type": "text", "text": "What shape is in the picture?"}]
    messages = [{"role": "user", "content": question}]
    reply = model.chat(messages, temperature=0, max_new_tokens=24)
    print(reply.content)

    # The picture's tokens come from the prefix cache, so the tower does not run again.
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "What colour is it?"}]
    reply = model.chat(messages, temperature=0, max_new_tokens=24)
    print(reply.content)
    print(f"{reply.timings.cached_tokens} of {len(reply.prompt_ids)} prompt tokens were cached.")
