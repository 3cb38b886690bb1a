// What llama.cpp makes of a GGUF file. Each line of input gives one line of output.
//   logits FILE    reads token ids, and prints the logits that follow each
//   tokenize FILE  reads a text in hexadecimal, and prints its ids
#include <llama.h>

#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

static void tokenize(const llama_vocab* vocab, const std::string& hex) {
  std::string text;
  for (size_t at = 0; at < hex.size(); at += 2) text += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
  std::vector<llama_token> ids(3 * text.size() + 8);
  ids.resize(llama_tokenize(vocab, text.data(), text.size(), ids.data(), ids.size(), true, true));
  for (llama_token id : ids) std::cout << id << ' ';
}

static bool print_logits(llama_model* model, const std::string& line) {
  std::istringstream words(line);
  std::vector<llama_token> ids{std::istream_iterator<llama_token>(words), {}};
  llama_context_params params = llama_context_default_params();
  params.n_ctx = 256;
  params.n_threads = params.n_threads_batch = 1;
  params.type_k = params.type_v = GGML_TYPE_F32;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, params);
  if (!context) return false;
  const int size = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (llama_token id : ids) {
    if (llama_decode(context, llama_batch_get_one(&id, 1))) return false;
    const float* logits = llama_get_logits_ith(context, -1);
    for (int token = 0; token < size; ++token) std::cout << logits[token] << ' ';
  }
  llama_free(context);
  return true;
}

int main(int, char** argv) {
  llama_backend_init();
  llama_model_params params = llama_model_default_params();
  params.vocab_only = std::string(argv[1]) == "tokenize";
  params.n_gpu_layers = 0;
  llama_model* model = llama_model_load_from_file(argv[2], params);
  if (!model) return 1;
  std::cout.precision(8);
  for (std::string line; std::getline(std::cin, line); std::cout << '\n') {
    if (params.vocab_only) {
      tokenize(llama_model_get_vocab(model), line);
    } else if (!print_logits(model, line)) {
      return 1;
    }
  }
}
