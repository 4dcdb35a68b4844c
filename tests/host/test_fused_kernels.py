"""Fused kernels run in pieces, and a piece is called exact only if it is."""

from support.workflows import scenario


def test_comfy_kitchens_operators_keep_their_values_and_the_budget_in_pieces(sim):
    found = scenario(sim, "kitchen_in_pieces")
    scenario(sim, "forget_tables")  # later tests expect an empty device
    assert len(found) > 10
    for name, case in found.items():
        may_differ = "rms" in name or "adaln" in name or "rotated" in name
        assert f"comfy_kitchen::{name.partition(',')[0]}" in case["split"], name
        assert case["is_named"] == may_differ, name
        assert case["error"] <= 0.01 * may_differ and case["share_of_budget"] <= 1, name


def test_attention_by_heads_is_exact_only_where_torch_leaves_the_keys_whole(stand_in):
    found = scenario(stand_in, "key_splits")
    assert {one["divides"] for one in found} == {True, False}
    assert [one["case"] for one in found if one["is_exact"] == one["divides"]] == []
