"""A worker extension for real `vllm serve`, which writes as RL trainers do."""


class Extension:
    def negate_embeddings(self):
        self.get_model().model.embed_tokens.weight.data.neg_()
