{{- if not (or .Values.insecure (and .Values.tls.secret (or .Values.tokenSecret .Values.tls.mutual))) }}
{{- fail "set tls.secret with tokenSecret or tls.mutual, or else set insecure" }}
{{- end }}
{{ include "knnd.role" (dict "root" . "role" "writer") }}
