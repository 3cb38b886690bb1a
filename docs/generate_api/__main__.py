from docs.generate_api import generated_files

for path, text in generated_files().items():
    path.write_text(text, "utf-8")
