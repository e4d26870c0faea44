groups:
  - name: muond
    rules:
      - alert: MuondDown
        expr: up{job="muond"} == 0
        for: 2m
        annotations:
          summary: The daemon does not answer. Live runs go on, but none starts or restarts.
      - alert: MuondHostDown
        expr: muond_host_up == 0
        for: 2m
        annotations:
          summary: "Host {{ $labels.host }} does not answer."
      - alert: MuondRunStandsStill
        expr: changes(muond_run_step[30m]) == 0
        for: 30m
        annotations:
          summary: "Run {{ $labels.run }} has finished no step for half an hour."
      - alert: MuondRunKeepsRestarting
        expr: increase(muond_run_restarts_total[1h]) >= 3
        annotations:
          summary: "Run {{ $labels.run }} keeps restarting; `muonctl inspect` has the causes."
      - alert: MuondRunSkipsSteps
        expr: increase(muond_run_skipped_steps_total[10m]) > 0
        annotations:
          summary: "Run {{ $labels.run }} has had gradients that were not finite."
      - alert: MuondLossRises
        expr: avg_over_time(muond_run_loss[5m]) > 1.5 * avg_over_time(muond_run_loss[30m] offset 5m)
        for: 5m
        annotations:
          summary: "The loss of run {{ $labels.run }} has risen by half."
