"""Progress bars and TensorBoard. They watch the stages of a run; the engine imports none of them."""
