-- Argo CD's health check for a GpuJob or a GpuService, which it passes as `obj`.
local status = obj.status or {}
if status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "waiting for the gpujob controller" }
end

local health = "Progressing"
if status.phase == "Failed" then
  health = "Degraded"
elseif status.phase == "Suspended" then
  health = "Suspended"
end
for _, condition in ipairs(status.conditions or {}) do
  if condition.type == "Ready" and condition.status == "True" then
    health = "Healthy"
  elseif condition.type == "Stalled" and condition.status == "True" then
    health = "Degraded"
  end
end
return { status = health, message = status.message }
