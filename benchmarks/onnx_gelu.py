"""`python -m benchmarks.onnx_gelu`. asv imports this beside commits that have no harness."""

if __name__ == "__main__":
    from fused.harness.onnx_gelu import main

    main()
