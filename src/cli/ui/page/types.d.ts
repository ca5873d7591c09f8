// What the Rust code in the folder above sends. This file is for the type checker, and is not served.

type ProblemKind =
  | "WrongToken"
  | "SignedOut"
  | "Forbidden"
  | "NotFound"
  | "NotInstalled"
  | "Disconnected"
  | "Unreachable"
  | "StillListing"
  | "Failed"
  | "Stopped";

interface ProblemData {
  kind: ProblemKind;
  message: string;
}

interface List<Row> {
  rows: Row[];
  page: number;
  pages: number;
  matching: number;
  phases: Record<string, number>;
  namespaces: string[];
  onlyNamespace: string | null;
}

interface JobRow {
  namespace: string;
  name: string;
  phase: string;
  message: string;
  progress: string;
  gpus: number;
  gpuHours: number;
  ageSeconds: number;
}

interface ServiceRow {
  namespace: string;
  name: string;
  phase: string;
  message: string;
  wantedReplicas: number;
  readyReplicas: number;
  endpoints: { job: string; addresses: Record<string, string> }[];
}

interface Span {
  from: number;
  to: number;
}

interface Attempt {
  launch: number;
  attempt: number;
  index?: number;
  group?: string;
  host: string;
  addresses?: Record<string, string>;
  gpus: number;
  peakMemoryMiB?: number;
  seconds: number;
  reason: string;
  exitCode?: number;
}

interface StepArray {
  size: number;
  succeeded: number;
  failed: number;
  failedIndexes: string;
  skippedIndexes?: string;
  values?: { index: number; value: string; phase: string }[];
}

interface Step {
  name: string;
  phase: string;
  reason?: string;
  message?: string;
  waitingSeconds: number;
  runningSeconds: number;
  needs?: string[];
  array?: StepArray;
  outputs?: Record<string, string>;
  attempts: Attempt[];
  logTail?: string;
}

interface StepTimes {
  span: Span;
  runningPeriods: { span: Span; isWasted: boolean }[];
  liveTasks: number;
  size: number | null;
}

type Action = "Suspend" | "Resume" | "Retry" | "Cancel";

interface JobPage {
  version: { uid: string; generation: number; hasUnreachableTask: boolean; lostByRetry: string | null };
  report: {
    namespace: string;
    name: string;
    phase?: string;
    message: string;
    seconds: number;
    gpuHours: number;
    parameters?: Record<string, string>;
    steps: Step[];
  };
  span: Span;
  timeline: StepTimes[];
  actions: Action[];
  hasWorkspace: boolean;
}

type Colour = number | [number, number, number];

interface TextSpan {
  text: string;
  colour?: Colour;
  background?: Colour;
  bold?: true;
  dim?: true;
  italic?: true;
  underline?: true;
  inverse?: true;
}

interface LogLines {
  finished: TextSpan[][];
  skipped: boolean;
  open: TextSpan[][];
}

interface LogReport {
  task: { step: string; index: number | null; attempt: number; launch: number; host: string } | null;
  lines: LogLines | null;
  problem: ProblemData | null;
  isLive: boolean;
  lacksStderr: boolean;
}

interface FileEntry {
  path: string;
  kind: "file" | "folder" | "link" | "other";
  size: number;
  modified: number;
}

interface FilesAnswer {
  waiting: string | null;
  entries: FileEntry[];
  leftOut: number;
  problems: string[];
  ticket: string | null;
}

interface StepName {
  namespace: string;
  job: string;
  step: string;
}

interface AgentCard {
  address: string;
  model: string;
  takesWork: boolean;
  quarantinedUntil?: string;
  total: number;
  held: number;
  free: number;
  holders: (StepName & { gpus: number })[];
  reservedFor: StepName | null;
}

interface RunningStep extends StepName {
  hosts: string[];
  gpus: number;
  seconds: number;
  secondsLeft: number | null;
  preemptible: boolean;
  stopping: boolean;
}

interface WaitingStep extends StepName {
  place: number | null;
  gpus: number;
  seconds: number;
  reason: string;
  urgent: boolean;
  expectedStart: string | null;
  noEstimate: "NoTimeLimit" | "CannotStart" | "TooFarBack" | "ClusterNotSeen" | null;
}

interface Usage {
  since: string;
  gpuHours: number;
  namespaces: Record<string, number>;
  days: Record<string, number>;
  rows: { day: string; namespace: string; gpuSeconds: number }[];
}

interface ClusterPage {
  agents: AgentCard[] | null;
  queue: { running: RunningStep[]; waiting: WaitingStep[] };
  runningSteps: number;
  waitingSteps: number;
  usage: Usage;
  usageDays: number;
  onlyNamespace: string | null;
  problems: string[];
}

type Child = Node | string | number | false | null | undefined | Child[];

/** One screen of the page. `load` fetches its data, and gives a function that draws that for the present URL. */
interface View {
  title: string;
  load(): Promise<() => Child>;
}
