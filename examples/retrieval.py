"""Find passages by their vectors, rerank the nearest, and answer from the best. Usage: retrieval.py [QUESTION]"""

import sys

import tomlm

PASSAGES = [
    "The Skerry Point lighthouse was built in 1871, from granite that came by barge.",
    "Its lamp burned paraffin until 1932, when a cable brought electricity from the mainland.",
    "Marta Lind was the last keeper of the lighthouse. She left in 1988.",
    "The ferry to Skerry Point leaves at nine and takes forty minutes.",
    "Puffins nest on the northern cliffs from April to August.",
    "The keeper's cottage is now a museum, which is closed on Mondays.",
]
question = sys.argv[1] if len(sys.argv) > 1 else "Who was the last keeper of the lighthouse?"

with tomlm.load("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    vectors = embedder.embed([question, *PASSAGES])
similarities = vectors[1:] @ vectors[0]  # These vectors have unit length, so this is the cosine.
nearest = [PASSAGES[index] for index in similarities.argsort()[::-1][:3]]

with tomlm.load("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = reranker.rerank(question, nearest)
for score, passage in sorted(zip(scores, nearest, strict=True), reverse=True):
    print(f"{score:6.2f}  {passage}")

with tomlm.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    request = f"{nearest[scores.argmax()]}\n\nAnswer from the text above: {question}"
    print(model.chat([{"role": "user", "content": request}], max_new_tokens=32, temperature=0).text)
