declare module "*?file" {
  const path: string;
  export default path;
}
