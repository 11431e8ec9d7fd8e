"""Problems with known answers, for both the tests and the benchmarks. Their tensors are on torch's default device."""
