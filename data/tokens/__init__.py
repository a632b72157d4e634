"""Documents as tokens: tokenizers, chat templates, the token cache and pre-tokenised files."""
