"""A pytest plugin that marks tests as `device` or `extended`. Each table has patterns of test names, by file."""

import fnmatch

# Their result depends on the device. They download nothing and start no subprocess.
DEVICE_TESTS = {
    "nn/test_models.py": ["test_tiny_model_matches_pytorch*", "test_bfloat16_*"],
    "nn/test_attention_vjp.py": ["test_*"],
    "nn/test_blocks.py": ["test_loop_*", "test_deep_*", "test_bfloat16_checkpoint_*"],
    "attacks/test_block_sparse.py": ["test_packed_search_*", "test_projection_matches_*", "test_skipped_projections_*"],
    "attacks/test_gbda.py": ["test_losses_and_gradients_*"],
    "attacks/test_any_token.py": ["test_gradients_are_pytorchs*", "test_ranking_is_numpys_sort*"],
    "runtime/test_accelerator.py": ["test_*"],
    "text_metrics/test_text_metrics.py": ["test_masked_language_model_matches_pytorch*"],
    "training/test_training.py": ["test_updates_match_pytorch_adamw*"],
}

# Slow tests that CI skips. Each pattern has the ids of the parametrized cases that it still runs.
EXTENDED_TESTS = {
    "attacks/test_any_token.py": {"test_pytorch_confirms_flips_with_every_kind_*": ["gpt2"]},
    "attacks/test_attack.py": {"test_pytorch_confirms_successes_on_*": ["gpt2"], "test_toxic_bert_*": []},
    "attacks/test_authors_reference.py": {"test_*": []},
    "attacks/test_edit_search.py": {"test_the_adversarial_training_example_*": [], "test_four_devices_*": []},
    "attacks/test_block_sparse.py": {"test_packed_search_with_refills_*": ["4-2"]},
    "attacks/test_search.py": {"test_the_defaults_on_real_rows_*": [], "test_pytorch_confirms_every_kind_*": ["bert"]},
    "cli/test_system_errors.py": {"test_file_size_limit_*": ["checkpoint"]},
    "nn/test_models.py": {"test_real_*": []},
    "runs/test_format2.py": {"test_each_method_reproduces_*": ["exhaustive", "paper"]},
    "runs/test_gate.py": {"test_toxic_bert_*": []},
    "runtime/test_accelerator.py": {"test_attack_runs_and_lowers_*": ["default", "any-token", "paper"]},
    "runtime/test_benchmark.py": {"test_tiny_benchmark_*": []},
    "runtime/test_devices.py": {
        "test_two_hosts_train_*": [],
        "test_thirteen_rows_*": ["guided-1"],
        "test_four_hosts_finish_training_*": [],
    },
    "training/test_hardening.py": {"test_a_multi_label_model_is_hardened_*": []},
    "training/test_training.py": {"test_every_architecture_learns_*": ["bert"], "test_multi_label_training": []},
    "victims/test_formats.py": {"test_every_config_setting_*": ["llama"]},
    "victims/test_prompted.py": {"test_real_chat_model_*": []},
}


def pytest_itemcollected(item):
    path, case_id = f"{item.path.parent.name}/{item.path.name}", item.name.partition("[")[2].removesuffix("]")
    if any(fnmatch.fnmatchcase(item.name, pattern) for pattern in DEVICE_TESTS.get(path, ())):
        item.add_marker("device")
    for pattern, kept_ids in EXTENDED_TESTS.get(path, {}).items():
        if fnmatch.fnmatchcase(item.name, pattern) and case_id not in kept_ids:
            item.add_marker("extended")
