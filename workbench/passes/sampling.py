from workbench.passes.decoding import Sampling as Sampling
