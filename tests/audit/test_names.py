from twinrun.formats.tensor_names import grouped


def test_layers_and_experts_are_grouped_into_ranges():
    names = [f"decoder.layers.{n}.mlp.experts.linear_fc1.weight{e}" for n in (0, 1, 2, 10) for e in (0, 1)]
    assert grouped(names) == {"decoder.layers.[0-2,10].mlp.experts.linear_fc1.weight[0-1]": names}


def test_numbers_that_belong_to_a_name_keep_it_apart():
    names = ["decoder.layers.3.mlp.linear_fc1.weight", "decoder.layers.3.mlp.linear_fc2.weight"]
    assert list(grouped(names)) == names
