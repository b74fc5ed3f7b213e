"""Sends prompts with lm-deluge, told only the limit: python deluge.py URL PROMPT_COUNT REQUESTS_PER_MINUTE"""

import os
import sys

from lm_deluge import LLMClient  # type: ignore[import-not-found]
from lm_deluge.models import register_model  # type: ignore[import-not-found]

url, prompt_count, requests_per_minute = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.environ["MOCK_API_KEY"] = "none"
register_model(id="mock", name="mock", api_base=url, api_key_env_var="MOCK_API_KEY")
client = LLMClient("mock", max_requests_per_minute=requests_per_minute)
client.process_prompts_sync([f"Prompt {index}" for index in range(prompt_count)], show_progress=False)
