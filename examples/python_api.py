"""A tour of the Python API. Run it as `python examples/python_api.py [MODEL]`."""

import sys

import tomlm

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

with tomlm.load(name) as model:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    print("Chat:", model.chat(question, max_new_tokens=24).text)

    print("Stream: ", end="")
    for piece in model.stream(question, max_new_tokens=24):
        print(piece, end="", flush=True)
    print()

    # Raw texts and lists of ids run as one batch. A seed makes sampling repeatable.
    for completion in model.generate(["The sky is", [1, 2, 3]], max_new_tokens=12, temperature=0.7, seed=1, stop="\n"):
        print(f"Generate: {completion.text!r} ({completion.finish_reason})")

    # With no new tokens, the model only scores the prompt.
    sentences = ["The cat sat on the mat.", "The mat cat the on sat."]
    for sentence, scored in zip(sentences, model.generate(sentences, max_new_tokens=0, logprobs=True), strict=True):
        print(f"Score: {sum(scored.prompt_logprobs):.1f} for {sentence!r}")

    try:
        model.generate("Hello", top_p=7)
    except tomlm.TomlmError as error:
        print("Error:", error)
