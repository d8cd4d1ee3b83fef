# Read only with --config=offline; otherwise MODULE.bazel applies.
load("//:tools/offline.bzl", "native_rules")

native_rules(name = "bazel_skylib")

native_rules(name = "rules_cc")

native_rules(name = "rules_python")
