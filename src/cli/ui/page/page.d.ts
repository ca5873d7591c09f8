// The types that only the page has. Like types.d.ts, this file is for the type checker, and is not served.

/** The page adds the kind "Stopped" when `gpujob ui` itself does not answer. */
type ProblemData = { kind: ProblemKind | "Stopped"; message: string };

type List<Row> = Omit<ListPage, "rows"> & { rows: Row[] };

type Child = Node | string | number | false | null | undefined | Child[];

/** One screen of the page. `load` fetches its data, and gives a function that draws that for the present URL. */
interface View {
  title: string;
  load(): Promise<() => Child>;
}
