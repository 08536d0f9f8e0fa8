{{- if .Values.replicas }}
{{- if not (or .Values.persistence.existingClaim (eq .Values.persistence.accessMode "ReadWriteMany")) }}
{{- fail "replicas share the writer's volume: set persistence.accessMode to ReadWriteMany" }}
{{- end }}
{{ include "knnd.role" (dict "root" . "role" "replica") }}
{{- end }}
