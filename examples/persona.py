"""From two system prompts to a persona vector, measured beside those system prompts."""

import steerlens as sl

model = sl.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
topics = ["day", "job", "town", "week", "family", "home", "future", "summer", "health", "school"]
asked = [form.format(t) for t in topics for form in ("How is your {}?", "Describe your {}.")]
cheerful, gloomy = "You are happy and love everything.", "You are miserable and hate everything."
pairs = sl.persona_pairs(model, cheerful, gloomy, asked[:12], max_new_tokens=20)
vec = sl.extract(model, pairs, layers=18, pool="response")[18].with_strength(0.25)
prompts, control = sl.chat_prompts(model, asked[12:]), sl.Controls(pairs, kinds=["prefix"])
result = sl.sweep(model, vec, prompts, samples=2, scorers="vader", controls=control)
print(result.table[["vector", "effect", "effect_low", "effect_high", "kl"]].round(2))
