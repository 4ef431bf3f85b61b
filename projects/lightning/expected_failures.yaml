# Lightning's tests that fail under the strategy, by reason. A name without a case stands for all of its cases.
StochasticWeightAveraging is refused on shards, with the fix:
  - test_swa_callback
  - test_swa_callback_scheduler_step
  - test_swa_deepcopy
  - test_swa_multiple_lrs
  - test_swa_resume_training_from_checkpoint
  - test_swa_resume_training_from_checkpoint_custom_scheduler
  - test_swa_warns
  - test_swa_with_infinite_epochs_and_batchnorm
ModelPruning is refused on shards, with the fix:
  - test_lottery_ticket_hypothesis_correctly_reset
  - test_multiple_pruning_callbacks
  - test_permanent_when_model_is_saved_multiple_times
  - test_pruning_callback
  - test_pruning_lth_callable
  - test_sparsity_calculation
Copying or pickling a sharded module is refused, with the fix:
  - test_model_checkpoint_manual_opt
  - test_model_torch_save
  - test_rich_progress_bar_can_be_pickled
  - test_tqdm_progress_bar_can_be_pickled
storage_options is refused without a CheckpointIO plugin:
  - test_trainer_save_checkpoint_storage_options
It counts or orders the calls of zero_grad, which we also make before the forward pass to save memory:
  - test_trainer_accumulate_grad_batches_with_callback
  - test_trainer_accumulate_grad_batches_zero_grad
  - test_trainer_model_hook_system_fit[True-True-kwargs0]
It counts the calls of torch.save, and we also call it for a checkpoint's record:
  - test_default_checkpoint_freq
  - test_top_k
It expects exactly Lightning's keys in a checkpoint:
  - test_load_from_checkpoint_hook_calls
  - test_trainer_model_hook_system_fit_no_val_and_resume_max_epochs
  - test_trainer_model_hook_system_fit_no_val_and_resume_max_steps
Its mock of Strategy.backward calls itself under any strategy that overrides that method:
  - test_multiple_optimizers_manual_call_counts[kwargs0]
  - test_multiple_optimizers_manual_log
  - test_step_with_optimizer_closure
  - test_step_with_optimizer_closure_2
It sets the strategy's world_size:
  - test_skip_training_step_not_allowed
It expects Lightning's wording for a missing checkpoint:
  - test_try_resume_from_non_existing_checkpoint
It expects a second fit not to be seeded again, as DDP seeds it:
  - test_training_starts_with_seed[True]
It expects an error from an optimizer that drops its closure, and we have run the closure by then:
  - test_optimizer_step_no_closure_raises
