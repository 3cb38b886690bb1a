from tomlm.authoring.shrink import lower_thresholds, shrink

REAL = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 12, "vocab_size": 128_000}


def shrunk(resolved=None, **config):
    return shrink(REAL | config, REAL | config | (resolved or {}))


def test_sizes_shrink_and_switches_stay():
    tiny = shrunk(attention_bias=True, sliding_window=None, n_shared_experts=0, quantization_config={"bits": 4})
    assert tiny == {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 4,
        "vocab_size": 256,
        "attention_bias": True,
        "sliding_window": None,
        "n_shared_experts": 0,
    }


def test_an_omitted_size_is_spelled_out_and_an_omitted_switch_is_not():
    tiny = shrunk({"intermediate_size": 11_008, "attention_bias": True})
    assert tiny["intermediate_size"] == 96
    assert "attention_bias" not in tiny


def test_attention_keeps_its_kind():
    assert [shrunk(num_key_value_heads=heads)["num_key_value_heads"] for heads in (32, 8, 1)] == [4, 2, 1]
    assert [shrunk(head_dim=size)["head_dim"] for size in (128, 256)] == [16, 32]


def test_every_kind_of_layer_is_kept_however_it_is_spelled():
    tiny = shrunk(
        layer_types=(["local"] * 5 + ["global"]) * 2,
        hybrid_pattern="MMMMM*" * 2,
        attn_layer_indices=[5, 11],
        per_layer_config={"05": {"head_dim": 512}, "11": {"head_dim": 512}},
    )
    assert tiny["layer_types"] == ["local", "global"] * 2
    assert tiny["hybrid_pattern"] == "M*M*"
    assert tiny["attn_layer_indices"] == [1, 3]
    assert tiny["per_layer_config"] == {"1": {"head_dim": 48}, "3": {"head_dim": 48}}


def test_rope_factors_follow_the_head_size():
    rope = {"short_factor": [1.0] * 64, "long_factor": list(range(64)), "original_max_position_embeddings": 4096}
    tiny = shrunk(rope_scaling=rope)["rope_scaling"]
    assert tiny["long_factor"] == list(range(0, 64, 8))
    assert tiny["original_max_position_embeddings"] == 16
    assert len(rope["long_factor"]) == 64


def test_thresholds_shrink_under_any_of_their_names():
    tiny = shrunk({"keep_window_size": 2048}, indexer_budget=2048, local_attention_window_len=512)
    assert (tiny["keep_window_size"], tiny["indexer_budget"], tiny["local_attention_window_len"]) == (8, 12, 8)
    tiny = shrunk(index_pool_size=16384, index_compression=16)
    assert (tiny["index_pool_size"], tiny["index_compression"]) == (32, 4)


def test_a_real_config_has_only_the_thresholds_lowered_that_are_out_of_reach():
    decoder = REAL | {"sliding_window": 20, "attention_chunk_size": None, "use_sliding_window": True}
    lowered, changes = lower_thresholds({"text_config": decoder}, {"text_config": decoder | {"index_topk": 2048}}, 90)
    assert changes == {"index_topk": 12}
    assert lowered == {"text_config": decoder | changes}


def test_a_selection_by_blocks_is_lowered_in_its_own_table_too():
    config = {"sparse_attention_config": {"sparse_block_size": 16, "sparse_topk_blocks": 16, "sparse_index_dim": 128}}
    lowered, _ = lower_thresholds(config, {}, 90)
    assert lowered == {"sparse_attention_config": config["sparse_attention_config"] | {"sparse_topk_blocks": 2}}


def test_ropes_original_length_is_a_threshold_only_where_the_frequencies_change_at_it():
    yarn = {"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 4096}}
    long = {"rope_scaling": {"long_factor": [2.0], "original_max_position_embeddings": 4096}}
    assert lower_thresholds(yarn, yarn, 90) == (yarn, {})
    assert lower_thresholds(long, long, 90)[0]["rope_scaling"]["original_max_position_embeddings"] == 16


def test_a_state_spaces_width_stays_the_product_of_its_heads():
    config = REAL | {"mamba_d_ssm": 4096, "mamba_n_heads": 32, "mamba_d_head": "auto"}
    tiny = shrink(config, config | {"mamba_d_head": 128})
    assert (tiny["mamba_d_ssm"], tiny["mamba_n_heads"], tiny["mamba_d_head"]) == (128, 8, 16)


def test_a_wrapper_shrinks_its_decoder_and_its_tower():
    wrapper = {"text_config": REAL, "vision_config": {"hidden_size": 1152, "num_hidden_layers": 27}}
    tiny = shrink(wrapper, wrapper)
    assert tiny["text_config"] == shrunk()
    assert tiny["vision_config"] == {"hidden_size": 32, "num_hidden_layers": 1}
