# The servers that check.py trains against. All ship in Gym's wheel, and need no other package.
config_paths:
  - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
  - resources_servers/example_single_tool_call/configs/example_single_tool_call_single_agent_turn.yaml
  - resources_servers/example_multi_step/configs/example_multi_step.yaml
  - resources_servers/example_multi_turn_gymnasium/configs/example_multi_turn_gymnasium.yaml

policy_base_url: http://127.0.0.1:8400/v1
policy_api_key: ${oc.env:GYM_KEY}
policy_model_name: policy
model_endpoint_readiness_timeout_seconds: 0  # the trainer starts after Gym

counter:
  resources_servers:
    example_session_state_mgmt: {entrypoint: app.py, domain: agent}

multireward:
  resources_servers:
    example_tool_call_multireward: {entrypoint: app.py, domain: agent}
