release: 0.19.2
# This release pads shards to 16 rows and counts the padding in Muon's scale, a second fault. The study used 1.
pad_for_alignment: 1
