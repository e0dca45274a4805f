"""All that knows torch's insides: private names, patches, tensor checks, ranks and CUDA."""
